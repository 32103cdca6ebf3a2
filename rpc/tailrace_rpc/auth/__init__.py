"""Keys, and the HMAC credentials that every gRPC call carries."""
