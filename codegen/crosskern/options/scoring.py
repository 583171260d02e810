"""The options of `evaluate`: what it measures, and the thresholds that fail a run."""

from dataclasses import dataclass

from crosskern.options.declaration import declared, option


@dataclass(frozen=True)
class Scoring:
    metric: str | None = option(
        None, "What to measure.  [default: from the labels and the output]", choices=("top-k", "auc", "snr")
    )


@dataclass(frozen=True)
class Thresholds:
    min_top_1: float | None = option(None, "Fail below this top-1 accuracy.", metavar="FRACTION", most=1)
    min_top_5: float | None = option(None, "Fail below this top-5 accuracy.", metavar="FRACTION", most=1)
    min_auc: float | None = option(None, "Fail below this area under the ROC curve.", metavar="FRACTION", most=1)
    min_snr: float | None = option(None, "Fail below this signal-to-noise ratio.", metavar="DB")
    min_agreement: float | None = option(
        None, "Fail if fewer of the answers are the baseline's.", metavar="FRACTION", most=1
    )
    max_drop: float | None = option(
        None, "Fail if top-1, AUC or SNR is further below the baseline's.", metavar="FRACTION|DB"
    )


SCORING, THRESHOLDS = declared(Scoring), declared(Thresholds, "Thresholds")
