"""A process and its place in a job: the launcher, devices, signals, exits and the watchdog."""
