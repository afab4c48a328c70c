"""What mmprep prints is worded here, for the command line and for a caller of `mmprep.pack` who asks for it."""
