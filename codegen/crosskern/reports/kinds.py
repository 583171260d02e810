"""Recognises each kind of report by its start, so that a command replaces only an earlier report of the same kind.

When the start of a report changes, its signature must also go on matching what earlier releases wrote.
"""

from crosskern.system.outputs import by_signature

_JSON = rb'\s*\{\s*"format_version":\s*\d+,\s*"crosskern_version":\s*"[^"]*",\s*"passed":\s*\w+,\s*"exit_status":'
_PAGE = rb'\s*<!DOCTYPE html>\s*<html lang="en">\s*<head>\s*(<meta [^>]*>\s*)*<title>crosskern'
_HEADING = rb"</title>\s*</head>\s*<body [^>]*>\s*<font [^>]*>\s*<h1>crosskern</h1>\s*"

JUNIT = by_signature("a JUnit report from crosskern", rb'<\?xml [^>]*>\s*<testsuites [^>]*name="crosskern"')
JSON = by_signature("a JSON report from crosskern", _JSON)
# `merge` never writes a shard's report, and `merge --json *.json` would lose the first.
MERGED_JSON = by_signature("a whole run's JSON report from crosskern", _JSON + rb'\s*\d+,\s*"shard":\s*null')
RESULTS_PAGE = by_signature("a page of results from crosskern", _PAGE + rb": [^<]*" + _HEADING)
LAYERS_PAGE = by_signature("a page from `crosskern debug`", _PAGE + _HEADING + rb"<h2>Layers: ")
PROFILE_PAGE = by_signature("a profile's page from crosskern", _PAGE + _HEADING + rb"<h2>Profile: ")
LAYERS_CSV = by_signature(
    "a table from `crosskern debug`",
    rb"case,target,layer,operator,tensor,step,kernel,stored,max_error,percent_incorrect,cosine,non_finite,"
    rb"rerun_max_error,verdict(,sequence_step)?\r?\n",
)
PROFILE_CSV = by_signature(
    "a profile's table from crosskern",
    rb"step,layers,ops,kernel,unit,dtype,shape,emulated,median_us,fastest_us,slowest_us,percent,multiply_accumulates,"
    rb"gmac_per_second,read_bytes,written_bytes,gb_per_second,input_shapes,calls,rounds(,instructions)?\r?\n",
)
OPERATORS_CSV = by_signature(
    "a table of results from `crosskern ops`",
    rb"testcase_name,(.*?,)?target,precision_status,precision,max_error,reference,message,seed,board,emulated,"
    rb"format_version\r?\n",
)
TRACE = by_signature("a trace from crosskern", rb'\s*\{\s*"traceEvents":\s*\[.*?"crosskern_version":')
