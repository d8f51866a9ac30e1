from fewsight.server.subprocess import start_daemon
from tests.helpers.peers import create_http_client


def test_permanent_deletion_and_purge_leave_nothing_to_undo(mutable_gallery):
    with start_daemon("--gallery", mutable_gallery) as daemon, create_http_client(daemon) as client:
        assert client.delete("/api/classes/gear", params={"permanent": True}).status_code == 204
        removal_id = client.delete("/api/classes/bolt").json()["id"]
        assert [removal["path"] for removal in client.get("/api/removals").json()] == ["bolt"]

        assert client.delete(f"/api/removals/{removal_id}").status_code == 204
        assert client.post(f"/api/removals/{removal_id}/undo").status_code == 404
        assert [entry["label"] for entry in client.get("/api/classes").json()] == ["chip", "die"]
    assert sorted(path.name for path in mutable_gallery.iterdir()) == ["chip", "die"]
