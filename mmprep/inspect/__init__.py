"""Looking into a published dataset: info, show, the HTML report, and verify."""
