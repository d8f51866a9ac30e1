"""Inspect labeled objects for damage, as a deferred stage after their labels are final.

`selection` chooses the crops, `anomalies` attaches the results to objects and events, and `stage` joins the two to
`fewsight.inspection`, which compares patches.
"""
