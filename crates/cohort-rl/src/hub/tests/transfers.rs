//! A hub that falters.

use std::fs;
use std::time::Duration;

use super::fails;
use super::mock::Mishap::{Dropped, RangeIgnored, Stalled};
use super::mock::{ID, Mock, Mode, OLD_ID};
use super::models::{MODEL, weights};
use crate::hub::fault::Fault;
use crate::hub::http::Http;
use crate::hub::{Hub, download_dataset, download_model};

fn interrupt(mock: &Mock, status: u16, header: &str) {
    mock.state().interruptions.push_back((status, format!("{header}\r\n")));
}

#[test]
fn a_transfer_that_keeps_dropping_goes_on_from_where_it_was() {
    let mock = Mock::new(MODEL);
    mock.state().mishaps = [Dropped(1), Dropped(0)].repeat(6).into();
    assert_eq!(weights(&download_model(&mock.online(), ID).unwrap()), "weights");
    assert_eq!(mock.state().starts, [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6]);
}

#[test]
fn a_transfer_that_stalls_goes_on_too_and_a_server_may_start_afresh() {
    let mock = Mock::new(MODEL);
    mock.state().mishaps = [Stalled(3), RangeIgnored].into();
    let hub = Hub { timeout: Duration::from_secs(2), ..mock.online() };
    assert_eq!(weights(&download_model(&hub, ID).unwrap()), "weights");
    assert_eq!(mock.state().starts[..2], [0, 3]);
}

#[test]
fn a_download_that_was_given_up_goes_on_the_next_time() {
    let mock = Mock::new(MODEL);
    mock.state().mishaps = [Dropped(4)].into_iter().chain([Dropped(0); 5]).collect();
    fails(download_model(&mock.online(), ID), 1, &["check the network"]);
    fails(download_model(&mock.offline(), ID), 2, &["HF_HUB_OFFLINE"]);
    assert_eq!(weights(&download_model(&mock.online(), ID).unwrap()), "weights");
    assert_eq!(mock.state().starts, [0, 4, 4, 4, 4, 4, 4]);
}

#[test]
fn a_busy_hub_is_waited_for_but_not_without_end() {
    let mock = Mock::new(MODEL);
    for status in [429, 500, 502, 503, 408, 429] {
        interrupt(&mock, status, "Retry-After: 3");
    }
    fails(download_model(&mock.online(), ID), 1, &["too many requests"]);
    interrupt(&mock, 429, "Retry-After: 86400");
    fails(download_model(&mock.online(), ID), 1, &["too many requests"]);
    assert_eq!(mock.state().requests, 7);
    interrupt(&mock, 429, "Retry-After: 3");
    assert_eq!(weights(&download_model(&mock.online(), ID).unwrap()), "weights");
}

#[test]
fn the_wait_is_the_one_that_the_hub_names() {
    let mock = Mock::new(MODEL);
    let hub = mock.online();
    let http = Http::new(&hub).unwrap();
    for (headers, seconds) in [
        ("Retry-After: 7", Some(7)),
        ("Retry-After: 7\r\nRateLimit: \"api\";r=0;t=55", Some(55)),
        ("RateLimit: \"resolvers\"; r=12; t=55", None),
    ] {
        interrupt(&mock, 429, headers);
        let fault = http.get(&http.url("any"), 0).unwrap_err();
        assert!(matches!(fault, Fault::Status { wait_seconds, .. } if wait_seconds == seconds), "{fault:?}");
    }
}

#[test]
fn a_busy_hub_is_waited_for_only_if_the_cache_falls_short() {
    let mock = Mock::new(&[("train.csv", "train"), ("test #1.csv", "test")]);
    let train = download_dataset(&mock.online(), ID, "train").unwrap();
    let requests = mock.state().requests;
    interrupt(&mock, 429, "Retry-After: 3");
    assert_eq!(download_dataset(&mock.online(), ID, "train").unwrap(), train);
    assert_eq!(mock.state().requests, requests + 1);
    interrupt(&mock, 429, "Retry-After: 3");
    let test = download_dataset(&mock.online(), ID, "test").unwrap();
    assert_eq!(fs::read_to_string(&test[0]).unwrap(), "test");
}

#[test]
fn a_renamed_private_model_is_followed_with_the_token() {
    let mock = Mock::new(MODEL);
    mock.state().mode = Mode::Private;
    assert_eq!(weights(&download_model(&mock.trusted(), OLD_ID).unwrap()), "weights");
}

#[test]
fn a_circle_of_redirects_ends() {
    let mock = Mock::new(MODEL);
    (0..30).for_each(|_| interrupt(&mock, 308, "Location: /again"));
    fails(download_model(&mock.online(), ID), 1, &["circle"]);
}

#[test]
fn xets_files_come_over_plain_http_from_a_host_that_never_sees_the_token() {
    let mock = Mock::new(MODEL);
    let storage = Mock::new(MODEL);
    mock.state().mode = Mode::Private;
    mock.state().storage = Some(storage.endpoint.clone());
    storage.state().mishaps = [Dropped(2)].into();
    // The storage sends the first request on within its own host.
    let commit = storage.state().commit();
    interrupt(&storage, 307, &format!("Location: /{ID}/resolve/{commit}/config.json"));

    let folder = download_model(&mock.trusted(), ID).unwrap();
    assert_eq!(weights(&folder), "weights");
    assert_eq!(storage.state().starts, [0, 2]);
    assert_eq!(storage.state().requests_with_token, 0);
    let blob = fs::read_link(folder.join("model.safetensors")).unwrap();
    assert!(blob.to_str().unwrap().starts_with("../../blobs/linked-"), "{blob:?}");
}

#[test]
fn two_downloads_at_once_fetch_each_file_once() {
    let mock = Mock::new(MODEL);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_eq!(weights(&download_model(&mock.online(), ID).unwrap()), "weights"));
        }
    });
    assert_eq!(mock.state().downloads.len(), 4);
}
