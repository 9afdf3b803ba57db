"""What `ucm doctor` says of `max_age` in a tier that engines do not sweep."""

import json
import math

from ucm._inspection.scan import FORMAT_DIRECTORY, Medium, TierInfo

_FINDING = "older records miss, but UCM removes one only when a load meets it"


def lifecycle_rule(url: str, max_age: float) -> dict[str, object]:
    prefix = url.removeprefix("s3://").partition("/")[2].strip("/")
    return {
        "ID": "ucm-max-age",
        "Status": "Enabled",
        "Filter": {"Prefix": f"{prefix}/{FORMAT_DIRECTORY}/".lstrip("/")},
        "Expiration": {"Days": math.ceil(max_age / 86400)},
    }


def expiry_advice(tier: TierInfo, max_age: float) -> tuple[str, str]:
    """A finding and its fix."""
    if tier.medium is not Medium.BUCKET:
        return _FINDING, f"have {tier.name} expire its objects after {max_age:,.0f} s"
    rule = json.dumps(lifecycle_rule(tier.location, max_age), ensure_ascii=False)
    return _FINDING, f"see that the bucket has this lifecycle rule: {rule}"
