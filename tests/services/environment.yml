# The servers that `make test-services` starts on loopback.
name: classifiers-services
channels:
  - conda-forge
dependencies:
  - rclone>=1.69  # for `rclone serve s3`
