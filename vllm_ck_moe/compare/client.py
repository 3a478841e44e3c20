"""Requests to a vLLM server. A failure is one line that names the server and holds no secret."""

import ipaddress
from typing import Any, Self

import httpx

from vllm_ck_moe.compare import CompareError

_CONNECT_SECONDS = 10
_LONGEST_QUOTE = 300


def _parse_url(text: str, name: str) -> httpx.URL:
    """The server's root, given that or its /v1."""
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise CompareError(f"the URL of {name} must look like http://HOST:PORT")
    if url.userinfo or url.query:
        raise CompareError(f"the URL of {name} cannot hold a password or a query; a key goes in VLLM_API_KEY")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/v1"), fragment=None)


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


class Client:
    """`model` is the name in requests. Without one, it is the first that the server lists."""

    def __init__(
        self, name: str, url: str, model: str | None = None, api_key: str | None = None, timeout: float = 600
    ) -> None:
        root = _parse_url(url, name)
        self.name, self.label, self.model, self._api_key = name, f"{name} at {root}", model, api_key
        self._http = httpx.Client(
            base_url=root,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            # A transport of its own keeps the environment's proxies out.
            transport=httpx.HTTPTransport() if _is_loopback(root.host) else None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """A POST of `body`, or else a GET. Returns the reply's JSON."""
        try:
            response = self._http.request("GET" if body is None else "POST", path, json=body)
        except httpx.ReadTimeout:
            raise CompareError(f"{self.label} did not answer {path} in time (--timeout)") from None
        except httpx.HTTPError as error:
            raise CompareError(f"no answer from {self.label}: {self._quote(str(error))}") from None
        if response.status_code == httpx.codes.UNAUTHORIZED:
            fault = "refused the API key" if self._api_key else "needs an API key"
            raise CompareError(f"{self.label} {fault}; set VLLM_API_KEY")
        if not response.is_success:
            raise CompareError(
                f"{self.label} answered {path} with status {response.status_code}: {self._quote(response.text)}"
            )
        try:
            return response.json()
        except ValueError:
            raise CompareError(f"{self.label} is no vLLM server: its answer to {path} is not JSON") from None

    def complete(self, prompts: list[list[int]], **options: Any) -> list[dict[str, Any]]:
        """A choice for each prompt, in order. They go in one request, so that they share batches."""
        reply = self.request("/v1/completions", {"model": self._name(), "prompt": prompts, **options})
        return sorted(reply["choices"], key=lambda choice: choice["index"])

    def tokenize(self, text: str, special_tokens: bool) -> tuple[list[int], int]:
        """The tokens, and the longest sequence that the server takes."""
        reply = self.request("/tokenize", {"model": self._name(), "prompt": text, "add_special_tokens": special_tokens})
        return reply["tokens"], reply["max_model_len"]

    def _name(self) -> str:
        self.model = self.model or self.request("/v1/models")["data"][0]["id"]
        return self.model

    def _quote(self, text: str) -> str:
        text = text.replace(self._api_key, "***") if self._api_key else text
        return " ".join(text.split())[:_LONGEST_QUOTE]
