"""The scalars in TensorBoard's event files. Only a source that has some loads this module."""

import array
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto import event_pb2
from tensorboard.util import tensor_util

from milepost._importing.report import ImportReport
from milepost._importing.sources import Store
from milepost_core.analysis.points import METRIC_ROW, Points, build, in_order

# A record's length and two checksums.
_FRAME_BYTES = 16


def read(store: Store, paths: Sequence[str], report: ImportReport) -> dict[str, Points]:
    """The files of one folder, oldest first. A step that was logged again keeps its last value."""
    steps: dict[str, array.array[int]] = defaultdict(lambda: array.array("q"))
    values: dict[str, array.array[float]] = defaultdict(lambda: array.array("d"))
    plugins: dict[str, str] = {}
    for path in paths:
        unread = store.files[path].size
        with store.fetched({"events": path}) as folder:
            for record in RawEventFileLoader(str(folder / "events")).Load():
                unread -= len(record) + _FRAME_BYTES
                event = event_pb2.Event.FromString(record)
                # A job that resumes with `purge_step` disowns what was logged from there on.
                if event.session_log.status == event_pb2.SessionLog.START:
                    for tag in steps:
                        kept = np.array(steps[tag]) < event.step
                        values[tag] = array.array("d", np.array(values[tag])[kept].tobytes())
                        steps[tag] = array.array("q", np.array(steps[tag])[kept].tobytes())
                for value in event.summary.value:
                    # Only a tag's first value need say which plugin it is for.
                    plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
                    if value.HasField("simple_value"):
                        number = value.simple_value
                    elif value.HasField("tensor") and plugin in ("", "scalars"):
                        tensor = tensor_util.make_ndarray(value.tensor)
                        if tensor.size != 1 or tensor.dtype.kind in "OSUc":
                            continue
                        number = float(tensor.item())
                    else:
                        continue
                    # Lightning logs this placeholder for its table of hyperparameters.
                    if (value.tag, number) != ("hp_metric", -1):
                        steps[value.tag].append(event.step)
                        values[value.tag].append(math.nan if math.isnan(number) else number)
        if unread > 0:
            report.warn(f"{path} is cut short or damaged, and its last {unread:,} bytes were left out")
    series = {tag: in_order(build(METRIC_ROW, steps[tag], values[tag])) for tag in steps}
    if negative := [tag for tag, points in series.items() if (points["step"] < 0).any()]:
        report.warn(f"values at negative steps were left out of {', '.join(negative)}")
    return {tag: kept for tag, points in series.items() if len(kept := points[points["step"] >= 0])}
