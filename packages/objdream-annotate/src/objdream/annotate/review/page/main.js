// Starts the review page. Each module renders its part whenever the store changes, in the order of these imports.

import "./tracking.js";
import "./list.js";
import "./grid.js";
import "./player.js";
import "./panel.js";
import "./keys.js";
import { showMessage } from "./dom.js";
import { refresh } from "./store.js";

const POLL_MS = 700;

addEventListener("unhandledrejection", (event) => {
  // A TypeError and the like are faults of the page, so they also go to the console.
  if (["Error", "AbortError"].includes(event.reason.name)) event.preventDefault();
  const { name, message } = event.reason;
  if (name !== "AbortError") showMessage(message[0].toUpperCase() + message.slice(1), true);
});

(function poll() {
  refresh().finally(() => setTimeout(poll, POLL_MS));
})();
