"""Workers: a `Host` holds objects and answers messages, and a `Worker` is a client's handle on one."""
