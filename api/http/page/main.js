// Starts the page.

import { startChat } from "./chat.js";
import { startDashboard } from "./dashboard.js";
import { pollForever } from "./status.js";

startDashboard();
startChat();
pollForever();
