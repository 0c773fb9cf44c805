"""The docs pages whose tables and figures come from the stored studies."""
