from support.server import serving


def test_requests_are_counted_under_served_names_only():
    with serving() as server:
        server.outputs("digits", [[0] * 64])
        server.predict("digits", [[0]])
        server.predict("made-up", [[0]])
        server.post("/shrink")
        assert "made-up" not in server.get("/metrics").text
        for model, status in (("digits", "200"), ("digits", "400"), ("", "404")):
            assert server.metric("modelpool_requests_total", model=model, status=status) == 1
        assert server.metric("modelpool_request_duration_seconds_count", model="digits") == 2
        assert server.metric("modelpool_batch_size_bucket", le="1.0") == 1
        assert server.metric("modelpool_queue_duration_seconds_count") == server.metric("modelpool_shrinks_total") == 1
