"""One run of the stages is a build. Its options, settings, guards, history and summary are here."""
