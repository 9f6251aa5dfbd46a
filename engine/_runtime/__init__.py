"""The engine, its requests' lifetimes, its health and its metrics. They run on the event loop.

To follow a request, read `engine.py`, `requests.py`, `input_processor.py` and `prompt_loader.py`.
`requests.py` also says how a request is cancelled at each stage.
"""
