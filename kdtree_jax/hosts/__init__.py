"""Agreement between the processes of one job."""
