"""Reading wheels, ELF files and GPU code."""
