"""S3, Google Cloud Storage and HDFS: the paths of their objects, and the leases that stand in for locks."""
