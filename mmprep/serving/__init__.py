"""A processor is saved with the settings under which a served model gets what it was trained on."""
