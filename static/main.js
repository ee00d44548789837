// Each part of the page is mounted with the status, the API and the key.

import { api } from "./api.js";
import * as balancer from "./balancer.js";
import * as cards from "./cards.js";
import * as charts from "./charts.js";
import * as chat from "./chat.js";
import * as experts from "./experts.js";
import { key } from "./key.js";
import * as requests from "./requests.js";
import * as resize from "./resize.js";
import * as snapshots from "./snapshots.js";
import { follow } from "./status.js";
import { subscribe } from "./store.js";
import * as timeline from "./timeline.js";

follow();
for (const part of [resize, cards, charts, timeline, balancer, chat, requests, snapshots, experts]) {
  part.mount({ subscribe, api, key });
}
