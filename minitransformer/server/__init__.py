"""The providers' HTTP APIs on a local model, with real KV reuse behind the usage that they report.

`app` has the routes, and `anthropic_api` and `openai_api` the two wire formats. `layout` turns a
prompt into tokens, and `service` joins the rules to the engine: start there.

`proxy` is the `record` command's server. It shares only `access` with the rest, and needs no JAX.
"""
