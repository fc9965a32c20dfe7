"""Object storage. All access goes through `Url`, which imports fsspec and its drivers on first use.

- `url`: `Url`, a path-like value.
- `retries`: the deadline and the retries of every request.
- `s3`, `generic`: the requests themselves, for S3 and for any other fsspec driver.
- `credentials`: keeping credentials out of configs and messages.
"""

from torchtitan.utils.remote.url import Info, Location, Url, delete, is_url, set_timeout, user_location

__all__ = ["Info", "Location", "Url", "delete", "is_url", "set_timeout", "user_location"]
