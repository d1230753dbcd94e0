@echo off
rem Runs a command in the project's own virtual environment, which is first made or brought up to date.
setlocal
rem The installer from python.org puts only the launcher py on the PATH. The Microsoft Store's and conda's have none.
if not defined PYTHON for %%p in (py.exe) do set "PYTHON=%%~$PATH:p"
if not defined PYTHON set "PYTHON=python"
"%PYTHON%" "%~dp0.ci\update_venv.py"
if errorlevel 1 exit /b 1
set "PATH=%~dp0.venv\Scripts;%PATH%"
%*
