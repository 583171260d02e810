"""Says why a PyTorch operator is refused, and what would help."""

import re

DECOMPOSE = "call run_decompositions() on the program before saving it"

# The ATen operators without a converter that PyTorch's default decompositions turn into ones that have one. The file
# does not tell, and reading it needs no PyTorch. Others, such as `linalg_det`, only become another unsupported one.
_DECOMPOSABLE = """
    _chunk_cat _unsafe_masked_index _unsafe_masked_index_put_accumulate addr adjoint affine_grid_generator aminmax
    atleast_1d atleast_2d atleast_3d binary_cross_entropy binary_cross_entropy_with_logits block_diag cartesian_prod
    chain_matmul column_stack conj conj_physical cosine_embedding_loss cross cross_entropy_loss cumulative_trapezoid
    diag diag_embed diagflat dsplit dstack fft_fftshift fft_ifftshift fliplr flipud float_power frobenius_norm ger
    gradient hann_window heaviside hinge_embedding_loss hsplit hstack huber_loss inner isclose isreal kl_div kron
    l1_loss linalg_cross linalg_diagonal linalg_matrix_power linalg_multi_dot linalg_norm linalg_vander
    linalg_vecdot logaddexp2 logspace mH margin_ranking_loss matrix_H matrix_power max_unpool2d max_unpool3d
    mse_loss msort multi_margin_loss multilabel_margin_loss nanmean nanquantile nansum nll_loss nll_loss_nd
    norm_except_dim pad_sequence pairwise_distance poisson_nll_loss quantile real renorm rot90 row_stack sinc
    smooth_l1_loss soft_margin_loss special_entr special_erf special_erfc special_exp2 special_expm1 special_log1p
    special_log_softmax special_logit special_logsumexp special_ndtr special_round special_sinc special_softmax
    special_xlog1py special_xlogy sum_to_size take trace trapezoid trapz triplet_margin_loss unfold_copy
    unsafe_split_with_sizes vander vdot vsplit vstack xlogy
"""
DECOMPOSABLE = frozenset(_DECOMPOSABLE.split())

_DATA_DEPENDENT = "the shape of its result depends on data"
_REASONS = {
    r"aten\.(poisson|binomial|_standard_gamma|_sample_dirichlet)": "that distribution has no generator",
    r"aten\.(_?unique.*|bincount)": _DATA_DEPENDENT,
    r"aten\.(_?fft_.*|stft|istft|view_as_complex|view_as_real|polar|complex)": "it needs complex numbers",
    r"aten\..*_backward": "it finds a gradient",
    r"higher_order\.associative_scan": "write it with scan or while_loop",
    r"higher_order\.wrap_with_autocast": DECOMPOSE,
    r"aten\._fused_moving_avg_obs_fq_helper.*": "call convert_pt2e(), or save the program without decomposing it",
    r"torchao\..*": "of torchao's operators, only the affine quantisers of integers are supported",
    r"(?!(aten|prims|higher_order|torch|math|_operator)\.).*": "a custom operator; register it with crosskern.operator",
}


def with_reason(op: str, function: str) -> str:
    """Names an unsupported operator, with a reason or advice if there is any. `function` is its bare name."""
    if op.startswith("aten.") and function in DECOMPOSABLE:
        return f"{op} ({DECOMPOSE})"
    reason = next((reason for pattern, reason in _REASONS.items() if re.fullmatch(pattern, op)), None)
    return f"{op} ({reason})" if reason else op
