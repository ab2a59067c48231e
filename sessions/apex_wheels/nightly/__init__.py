"""What whoever keeps a nightly running uses: status, diff, clean, and jobs for CI and Slurm."""
