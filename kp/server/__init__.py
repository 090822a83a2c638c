"""HTTP. Each wire protocol is a thin adapter over one request type, `call.Call`."""
