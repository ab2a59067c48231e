"""What whoever installs a wheel uses: `install` and `doctor`."""
