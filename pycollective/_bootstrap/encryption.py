"""The errors of ranks that cannot encrypt, or that disagree on whether to."""

from pycollective._core import openssl
from pycollective._errors import CollectiveError, MismatchError


def openssl_problem() -> str:
    """Returns why this host has no usable OpenSSL, or an empty string if it has one."""
    try:
        openssl()
    except OSError as error:
        return str(error)
    return ""


def no_openssl(who: str, ranks: list[int], problem: str = "") -> CollectiveError:
    return CollectiveError(
        f"{who} has no usable OpenSSL, which connections between hosts need"
        f"{f' ({problem})' if problem else ''}. Install OpenSSL 1.1.1 or later there, or name its "
        "libssl in PYCOLLECTIVE_OPENSSL. On a network that you trust, every rank may pass "
        "encrypt=False instead.",
        ranks,
    )


def disagreement(first: str, second: str, ranks: list[int], first_encrypts: bool) -> MismatchError:
    return MismatchError(
        f"{first} has encrypt={first_encrypts}, but {second} has encrypt={not first_encrypts}. "
        "Every rank needs the same: check the keyword, and PYCOLLECTIVE_ENCRYPT on each host.",
        ranks,
    )
