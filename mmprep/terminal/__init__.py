"""What a build prints is worded here, for the command line and for `mmprep.pack` alike."""
