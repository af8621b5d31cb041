"""The step loop, the scheduler and agreement between ranks."""
