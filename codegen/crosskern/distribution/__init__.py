"""Runs jobs elsewhere: in local processes, on a Dask cluster, in shards, or later from an export."""
