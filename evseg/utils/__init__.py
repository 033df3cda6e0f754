"""Errors, files, devices, logging and process groups. Nothing here imports another evseg package."""
