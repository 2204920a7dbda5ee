# Least-squares gains for each update of pid_vi, which fall back on a plain step.
name: auto
