"""The website: `make site` builds it into `site/`. README.md in this folder says how."""
