"""Calls single operators on an Ascend device, through the C interface of the installed CANN."""
