"""Looks at a model beyond its overall metrics: by slices, against a baseline, and feature by feature.

| Job | Modules |
|---|---|
| The passes over the data, which give a `Report` | `passes` |
| The data, which is read once for each pass | `data`, and its two kinds `stored` and `given` |
| Each sample's slice | `slices`, `unseen` |
| Confidence intervals | `intervals` |
| The result, its gates and its forms | `report`, `requirements`, `tables`, `page` |
"""
