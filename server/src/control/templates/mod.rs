//! The routes of templates, their builds and their tags.

mod bodies;
pub mod upload;
mod views;

use std::sync::Arc;

use hyper::http::request::Parts;
use hyper::{StatusCode, Uri};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use self::bodies::{AssignTags, NewBuild, RemoveTags, StartBuild};
use super::bodies::parse;
use super::lists::{PAGE, page};
use crate::fleet::Fleet;
use crate::fleet::templates::{Build, Level};
use crate::http::{self, Failure, Reply, Result, no_content, query};
use crate::log::timestamp;

/// Nothing, if there is no such route.
pub fn route(fleet: &Arc<Fleet>, head: &Parts, body: &[u8]) -> Result<Option<Reply>> {
    let words: Vec<_> =
        head.uri.path().split('/').skip(1).map(|it| percent_decode_str(it).decode_utf8_lossy()).collect();
    let (uri, ok) = (&head.uri, |value: Value| http::json(StatusCode::OK, &value));
    let reply = match (head.method.as_str(), &*words.iter().map(|word| &**word).collect::<Vec<_>>()) {
        ("POST", ["v3", "templates"]) => {
            let (name, tags, size) = parse::<NewBuild>(body)?.into_wishes()?;
            http::json(StatusCode::ACCEPTED, &views::requested(&fleet.request_build(&name, tags, size)?))
        }
        ("POST", ["v2", "templates", template, "builds", build]) => {
            fleet.start_build(template, build, parse::<StartBuild>(body)?.into_recipe(fleet.uploads())?)?;
            http::json(StatusCode::ACCEPTED, &json!({}))
        }
        ("GET", ["templates", "aliases", name]) => {
            ok(json!({ "templateID": fleet.template_id(name)?, "public": false }))
        }
        ("GET", ["templates", template, "files", hash]) => {
            fleet.template(template)?;
            http::json(StatusCode::CREATED, &upload::link(fleet.uploads(), head, hash)?)
        }
        ("GET", ["templates", template, "builds", build, "status"]) => ok(status(fleet, template, build, uri)?),
        ("POST", ["templates", "tags"]) => {
            let AssignTags { target, tags } = parse(body)?;
            let build = fleet.assign_tags(&target, &tags)?;
            http::json(StatusCode::CREATED, &json!({ "buildID": build, "tags": tags }))
        }
        ("DELETE", ["templates", "tags"]) => {
            let RemoveTags { name, tags } = parse(body)?;
            fleet.remove_tags(&name, tags).map(|()| no_content())?
        }
        ("GET", ["templates", template, "tags"]) => {
            let tags = fleet.template(template)?.tags.into_iter();
            ok(tags
                .map(|(name, it)| json!({ "tag": name, "buildID": it.build, "createdAt": timestamp(it.assigned_at) }))
                .collect())
        }
        ("GET", ["templates", template, "builds"]) => builds(fleet, template, uri)?,
        ("GET", [version @ .., "templates"]) if matches!(version, [] | ["v2"]) => {
            let all = fleet.templates().into_iter().map(|it| ((it.created_at, it.id.clone()), it));
            page(uri, all.collect(), if version.is_empty() { usize::MAX } else { PAGE }, |_, it| views::listed(it))?
        }
        ("GET", ["templates", template] | ["v2", "templates", template]) => {
            ok(views::details(&fleet.template(template)?))
        }
        ("DELETE", ["templates", template] | ["v2", "templates", template]) => {
            fleet.delete_template(template).map(|()| no_content())?
        }
        _ => return Ok(None),
    };
    Ok(Some(reply))
}

fn status(fleet: &Fleet, template: &str, build: &str, uri: &Uri) -> Result<Value> {
    let number = |name, default| {
        let number = query(uri, name).map_or(Ok(default), |text| text.parse::<usize>());
        number.map_err(|_| Failure::invalid(format!("{name} must be a number from 0")))
    };
    let level = query(uri, "level").map_or(Ok(Level::Debug), |text| serde_json::from_value(text.into()));
    let level = level.map_err(|_| Failure::invalid("level must be debug, info, warn or error"))?;
    let (offset, limit) = (number("logsOffset", 0)?, number("limit", PAGE)?.min(PAGE));
    let (template, build, log) = fleet.build_status(template, build)?;
    let entries = log.as_ref().map(|log| log.page(level, offset, limit)).unwrap_or_default();
    Ok(views::status(&template, &build, &entries, log.as_deref()))
}

fn builds(fleet: &Fleet, template: &str, uri: &Uri) -> Result<Reply> {
    let (template, statuses, tags) = (fleet.template(template)?, query(uri, "statuses"), query(uri, "tags"));
    let has = |list: &str, word: &str| list.split(',').any(|item| item == word);
    let is_wanted = |build: &&Build| {
        statuses.as_ref().is_none_or(|list| has(list, views::state(build)))
            && tags.as_ref().is_none_or(|list| template.tags_of(build).any(|tag| has(list, tag)))
    };
    let found = template.builds.iter().filter(is_wanted).map(|build| ((build.created_at, build.id.clone()), build));
    page(uri, found.collect(), PAGE, |_, build| views::build(&template, build))
}
