// Keeps the first page fresh, without taking the keyboard's place away.
"use strict";

const REFRESH_MS = 30000;

async function refresh() {
  const main = document.querySelector("main");
  try {
    const response = await fetch(location.href);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
    const focusable = () => [...main.querySelectorAll("a, [tabindex]")];
    const place = focusable().indexOf(document.activeElement);
    main.replaceChildren(...fresh.childNodes);
    focusable()[place]?.focus({preventScroll: true});
  } catch {
    main.querySelector("#unreachable")?.remove();
    const warning = Object.assign(document.createElement("p"), {id: "unreachable", className: "warning", role: "alert"});
    warning.textContent = "Out of date: the server does not answer.";
    main.querySelector("h1").after(warning);
  }
}

if (document.querySelector("main[data-refreshes]")) setInterval(() => document.hidden || refresh(), REFRESH_MS);

// After Back, a browser would show what was typed for the next page above this page's table.
addEventListener("pageshow", event => event.persisted && [...document.forms].forEach(form => form.reset()));
