//! Endpoints and connections that come and go.
