# cpid-run -m hydra/launcher=slurm hydra.launcher.partition=NAME kp=0,0.1 seed=0,1,2
defaults:
  - submitit_slurm

name: cpid
cpus_per_task: 1
# engine=official starts a simulator process for each env, and has peaked at 2.6 GB.
mem_gb: 4
timeout_min: 240
# A job that times out is requeued at most this many times, and resumes from its checkpoint.
max_num_timeout: 20
signal_delay_s: 30
