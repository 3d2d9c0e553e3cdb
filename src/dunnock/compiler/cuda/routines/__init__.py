"""Routines: the code with which the threads of a block carry out one kernel."""
