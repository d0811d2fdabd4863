"""What a program calls, and the command line too."""
