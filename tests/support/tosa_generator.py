"""A seeded sample of the tests that Arm's generator can make for TOSA 1.0."""

import random
import re
from collections import defaultdict
from itertools import chain, zip_longest

# What a test's name says of types that are neither float32 nor integers of version 1.0.
_OTHER_TYPES = re.compile(r"(?<![a-z])(out|acc|x)?(b?f16|f8|f6|f4|mx|i64|bs\d)")
_TYPES = ("bool", "int4", "int8", "int16", "int32", "int48", "fp32", "shape")
# The generator makes a test of a float sum's accuracy only if it has a thousand results.
_EXTENTS = {
    "conv3d": [4, 10],
    "fft2d|rfft2d|matmul": [24, 70],
    ".*conv2d|avg_pool2d|reduce_sum": [6, 18],
    ".*": [1, 13],
}


def generate(folder, per_operator, kind="positive", operators=".*", seed=0, extents=None, arguments=()):
    """The folders of the tests. An operator's are spread over its types and, for negative tests, over its faults."""
    from tosa_tools.conformance import model_files
    from tosa_tools.generator import tosa_verif_build_tests as builder
    from tosa_tools.tosa_serializer import Op

    options = builder.parseArgs(
        [
            *("-o", str(folder), "--seed", str(seed), "--tosa-version", "1.0"),
            *("--max-batch-size", "2", "--max-resize-output-dim", "100", "--fp-values-range=-max,max"),
            *("--target-dtype", *_TYPES, *arguments),
        ]
    )
    options.generate_lib_path = model_files.find_tosa_file(model_files.TosaFileType.GENERATE_LIBRARY, None, False)
    generator = builder.TosaTestGen(options, builder._get_tosa_version("1.0"))
    # The generator offers later operators too. The schema numbers them after the last one of 1.0.
    current = {name for name, op in Op.__members__.items() if op.value <= Op.CONST_SHAPE.value}
    groups = defaultdict(lambda: defaultdict(list))
    for variant, entry in generator.TOSA_OP_LIST.items():
        operator = generator.getOperatorNameStr(variant)
        if not re.fullmatch(operators, operator) or (kind == "negative" and "error_if_validators" not in entry):
            continue
        if entry["op"].name not in current:
            continue
        options.tensor_shape_range = extents or next(v for k, v in _EXTENTS.items() if re.fullmatch(k, operator))
        if (operator, kind) == ("concat", "negative"):  # it would halve a longer axis down to 0, and then fail
            options.tensor_shape_range = [2, 4]
        for test in generator.genOpTestList(variant, [], options.target_ranks, options.target_dtypes, kind):
            if not _OTHER_TYPES.search(test.name()):
                groups[operator][test.errorName or str(test.dtypeOrListOnCreation)].append(test)
    chance = random.Random(seed)
    for by_type in groups.values():
        columns = [chance.sample(tests, min(len(tests), per_operator)) for tests in by_type.values()]
        chance.shuffle(columns)
        for test in list(filter(None, chain(*zip_longest(*columns))))[:per_operator]:
            assert generator.serializeTest(test), test.name()
    return sorted(path.parent for path in folder.glob("*/*/desc.json"))
