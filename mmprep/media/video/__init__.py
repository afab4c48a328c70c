"""The frames that a plan asks for are found in a video, decoded and resized."""
