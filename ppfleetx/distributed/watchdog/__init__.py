"""Ending a job, on every node and every device, when one of its ranks is dead, stuck or never came.

Each rank starts a small process, its monitor, because a rank that waits inside Paddle may hold the GIL, and then none
of its own threads can act. The monitors report to that of rank 0, which gives the verdict. Nothing here runs for a
collective, and nothing in this package but `client` needs Paddle.

client    The rank's side: joining, telling its monitor whether it works or waits, and ending.
monitor   The process beside the rank, and the messages to and from it.
verdict   Which rank is to blame.
"""
