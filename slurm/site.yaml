# An example site profile. Copy it, keep what your cluster needs, and name the copy with --profile
# or in $POLYENC_SLURM_PROFILE. A flag replaces a value here, or adds to a list.
partition: gpu
account: my-project
qos: normal
constraint: a100
time: 24:00:00
cpus_per_task: 8
mem: 256G

# Shell, run on the first node before the tasks start. A line that fails ends the job.
setup:
  - module load cuda

# Values are taken as they stand. For one that needs the shell, put an `export` in setup.
env:
  NCCL_SOCKET_IFNAME: ib0
  GLOO_SOCKET_IFNAME: ib0

sbatch:
  - --mail-type=END,FAIL
  # - --no-requeue    # Where the site rejects --requeue.

# In a container, polyenc must be installed in the image, and the data and the runs must keep their paths.
# srun:
#   - --container-image=/images/polyenc.sqsh
#   - --container-mounts=/scratch:/scratch
# python: /opt/venv/bin/python
# Or, with a launcher in front:
# python: apptainer exec --nv /images/polyenc.sif python

# Time to finish a step and write a checkpoint before the limit.
warning_seconds: 300

# For jobs without GPUs, such as tokenizer and shard. A key here replaces the one above, and null unsets it.
cpu:
  partition: cpu
  constraint: null
  mem: 64G
  setup: []
