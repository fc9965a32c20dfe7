"""Finds credentials in URLs, so that they are refused before they reach a log or a saved config."""

import os
import re

# A password may hold a slash. A port is no password, and neither is the name in abfs://container@account.
_USER = re.compile(r"(?<=://)[^\s/:@]*:(?!:|\d+[/,])[^\s@]{0,4096}@|(?:(?<=http://)|(?<=https://))[^\s/@]+@")
_SIGNED_QUERY = re.compile(
    r"\?(?:[^\s?]*&)?[\w-]*(?:sig|signature|token|credential|secret|password|key|keyid)=\S*", re.I
)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# Follows the name of the key or argument.
HAS_CREDENTIALS = (
    "has a URL with a password or a signature, which would end up in logs and saved configs. "
    "Give credentials in the storage's usual environment variables or files, such as AWS_ACCESS_KEY_ID."
)


def without_credentials(text: str) -> str:
    """Hides the passwords and the signed query strings of any URLs in the text."""
    before, separator, rest = _USER.sub("***@", text).partition("://")
    return before + separator + _SIGNED_QUERY.sub("?***", rest)


def without_secrets(message: str) -> str:
    """Also hides the keys in the environment, which a server or a driver may quote in an error."""
    for secret in filter(None, map(os.environ.get, _SECRET_VARIABLES)):
        message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
    return without_credentials(message)


def has_credentials(text: str) -> bool:
    return without_credentials(text) != text
