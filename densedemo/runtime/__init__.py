"""A process and its job: launch, devices, signals and the watchdog."""
