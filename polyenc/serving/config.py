"""The settings of `polyenc serve`."""

from polyenc_core.settings import Settings, setting

TOKEN_VARIABLE = "POLYENC_TOKEN"


class ServeConfig(Settings):
    host: str = setting("127.0.0.1", "The address to listen on; 0.0.0.0 for all.", flag="HOST", min_length=1)
    port: int = setting(8000, "The port; 0 takes a free one.", flag="PORT", ge=0, le=65535)
    root_path: str = setting(
        "", "The path under which a proxy shows the server, such as /faq.", pattern=r"^(/[\w.~-]+)*$"
    )
    max_batch: int = setting(64, "The most requests that the model answers at once.", ge=1)
    max_waiting: int = setting(512, "Refuse a request at once if this many are waiting already.", ge=1)
    max_body_bytes: int = setting(262_144, "Refuse a request whose body is larger.", ge=1)
    body_seconds: float = setting(5, "Refuse a request whose body takes longer to arrive.", gt=0)
    max_top: int = setting(1000, "Refuse a request for more results.", ge=1)
    reload_seconds: float = setting(1, "How often to look for a new index.", gt=0, le=86_400)
    stop_seconds: int = setting(30, "How long a stop waits for the requests in progress.", ge=1)
