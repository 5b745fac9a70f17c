"""The review page, on which a person checks tracks, corrects them and tracks again.

`server` answers the scripts in the `page` folder. It takes the list of tracks from `snapshot` and the pictures from
`media`, saves changes through `decisions`, and runs `objdream annotate` through `tracking`. The page writes only
`review.json`, so it can stay open while any other command runs.
"""
