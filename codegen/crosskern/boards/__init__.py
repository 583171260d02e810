"""Boards: the inventory, the choice of a free one, and a folder for each way of reaching one."""
