//! The node's disk.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

use serde_json::json;
use support::{cluster::text, link::State, process::Process, wait};

use super::{client::version_of, site::*};

#[test]
fn a_lost_store_is_never_served_as_empty() {
    let mut site = Site::start();
    site.add_pod_with_secret("till", "1234");
    site.local.wait_for_names(PODS, &["till"]);
    assert_private(&site.edge.state_dir);
    let mut second = Process::start("second", site.cluster.plane.folder(), &mut site.edge.command);
    assert!(!second.exit_status().success(), "two processes must not share a store");

    let store = site.edge.state_dir.join("store");
    let scramble =
        |file: &Path| fs::write(file, fs::read(file).unwrap().iter().map(|byte| byte ^ 1).collect::<Vec<_>>()).unwrap();
    let wipe = || fs::remove_dir_all(&store).unwrap();
    let scramble_index = || scramble(&store.join("index.redb"));
    let cut_index = || fs::File::options().write(true).open(store.join("index.redb")).unwrap().set_len(5000).unwrap();
    let damages: [(&dyn Fn(), bool); 3] = [(&wipe, false), (&scramble_index, true), (&cut_index, true)];
    for (damage, is_reported) in damages {
        let before = version_of(&site.local.get(PODS));
        site.edge.process.kill();
        damage();
        site.edge.set_uplink(State::Cut);
        site.edge.restart();
        assert_eq!(site.edge.process.log().contains("it is set aside as"), is_reported);
        assert_eq!(site.local.code(PODS), 503);
        site.edge.set_uplink(State::Up);
        site.edge.wait_for_copy();
        assert_eq!((site.local.names(PODS), site.local.names(SECRETS)), (vec!["till".into()], vec!["till".into()]));
        assert!(version_of(&site.local.get(PODS)) > before);
    }
}

#[test]
fn a_damaged_file_costs_only_its_object() {
    let mut site = Site::start();
    type Damage = fn(&Path);
    let damages: [(&str, Damage); 4] = [
        ("cut", |file| fs::File::options().write(true).open(file).unwrap().set_len(20).unwrap()),
        ("garbled", |file| fs::write(file, fs::read_to_string(file).unwrap().replace("Opaque", "Opaqux")).unwrap()),
        ("missing", |file| fs::remove_file(file).unwrap()),
        ("unreadable", |file| fs::remove_file(file).and_then(|()| fs::create_dir(file)).unwrap()),
    ];
    let all = ["cut", "garbled", "missing", "unreadable", "whole"];
    all.iter().for_each(|name| site.add_pod_with_secret(name, name));
    site.local.wait_for_names(PODS, &all);
    site.edge.process.kill();
    site.edge.set_uplink(State::Cut);
    for (name, damage) in damages {
        let mut files = fs::read_dir(site.edge.state_dir.join("store")).unwrap().map(|entry| entry.unwrap().path());
        damage(&files.find(|file| fs::read_to_string(file).is_ok_and(|json| json.contains(&encoded(name)))).unwrap());
    }

    for _before_and_after_another_restart in 0..2 {
        site.edge.restart();
        assert_eq!(site.local.names(PODS), all);
        assert_eq!(site.local.code(&format!("{SECRETS}/whole")), 200);
        for (name, _) in damages {
            assert_eq!(site.local.code(&format!("{SECRETS}/{name}")), 503, "it must not pass for absent");
            assert_eq!(site.local.code(&format!("{SECRETS}?fieldSelector=metadata.name={name}")), 503);
            assert!(site.edge.process.log().contains(&format!("v1/secrets/default/{name} is damaged")));
        }
    }

    site.cluster.delete(&format!("{SECRETS}/missing"));
    site.edge.hub_link.set(State::Up);
    site.local.wait_for_names(SECRETS, &["cut", "garbled", "unreadable", "whole"]);
    wait::until_eq("the deleted one", || site.local.code(&format!("{SECRETS}/missing")), 404);
    site.edge.hub_link.set(State::Cut);
    site.edge.restart();
    assert_eq!(text(&site.local.get(&format!("{SECRETS}/garbled"))["data"]["key"]), encoded("garbled"));
    assert!(!site.edge.process.log().contains("is damaged"));
}

fn assert_private(path: &Path) {
    assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    fs::read_dir(path).into_iter().flatten().for_each(|entry| assert_private(&entry.unwrap().path()));
}

/// Pods come and go, each with a large Secret. Whatever is on disk, every pod has its Secret and no other Secret is left.
#[test]
fn a_kill_during_a_write_leaves_a_consistent_store() {
    let mut site = Site::start();
    site.add_pod_with_secret("till", "1234");
    site.local.wait_for_names(PODS, &["till"]);
    let Site { cluster, edge, local, .. } = &mut site;
    let (done, filling) = (AtomicBool::new(false), "x".repeat(100_000));
    let mut random = fastrand::Rng::with_seed(1);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in (1..2000).take_while(|_| !done.load(Ordering::Relaxed)) {
                let name = format!("churn-{number}");
                add_secret(cluster, &name, &filling);
                add_pod(cluster, &name, NODE, &json!({"imagePullSecrets": [{"name": name}]}));
                let _ = cluster.request(
                    "DELETE",
                    &format!("{PODS}/churn-{}?gracePeriodSeconds=0", number - 1),
                    &json!(null),
                );
                // Long after its pod, or a hub whose watch of pods lags would rightly send the pod without it.
                let _ = cluster.request("DELETE", &format!("{SECRETS}/churn-{}", number - 200), &json!(null));
            }
        });
        for _ in 0..6 {
            let seen = local.names(PODS);
            edge.hub_link.set(State::Up);
            wait::until("changes to flow", || local.names(PODS) != seen);
            std::thread::sleep(std::time::Duration::from_millis(random.u64(..100)));
            edge.process.kill();
            edge.set_uplink(State::Cut);
            edge.restart();
            let pods = local.names(PODS);
            let is_consistent = pods.contains(&"till".into()) && pods == local.names(SECRETS);
            done.store(!is_consistent, Ordering::Relaxed);
            assert!(is_consistent, "{pods:?} {:?}", local.names(SECRETS));
            assert_eq!(text(&local.get(&format!("{SECRETS}/till"))["data"]["key"]), encoded("1234"));
        }
        done.store(true, Ordering::Relaxed);
    });
}
